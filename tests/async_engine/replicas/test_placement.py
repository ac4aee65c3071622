import pytest

from headrace import LoadError
from headrace.replicas.placement import Resources, options_for, resources_for


@pytest.mark.parametrize(
    ("replicas", "options", "node_cores", "gpus", "resources"),
    [
        (2, {}, [16], 0, Resources(8, 0)),
        (3, {}, [2], 0, Resources(1, 0)),
        (3, {}, [0, 8, 8], 0, Resources(4, 0)),
        (2, {"threads": 3}, [16], 0, Resources(3, 0)),
        (2, {}, [16], 4, Resources(1, 1)),
        (2, {"device": "cpu"}, [16], 4, Resources(8, 0)),
        (2, {"quantization": "int8"}, [16], 4, Resources(8, 0)),
        (2, {"quantization": "int8", "device": "cuda"}, [16], 4, Resources(1, 1)),
    ],
)
def test_each_replica_gets_a_gpu_or_its_share_of_cores(
    replicas, options, node_cores, gpus, resources
):
    assert resources_for(replicas, options, node_cores, gpus, can_grow=False) == resources


def test_too_few_gpus_are_refused_unless_more_may_come():
    with pytest.raises(LoadError, match="there are 1 for 2: lower --replicas"):
        resources_for(2, {}, [16], 1, can_grow=False)
    assert resources_for(2, {"device": "cuda"}, [16], 0, can_grow=True) == Resources(1, 1)


def test_a_replica_has_its_own_threads_and_trace(tmp_path):
    options = options_for(1, Resources(4, 0), {"trace": str(tmp_path / "t.json"), "overlap": False})
    assert options == {"trace": str(tmp_path / "t-1.json"), "overlap": False, "threads": 4}
