import pytest

from headrace import LoadError
from headrace.replicas.placement import Share, options_for, share_of


@pytest.mark.parametrize(
    ("replicas", "options", "node_cores", "gpus", "share"),
    [
        (2, {}, [16], 0, Share(8, 0)),
        (3, {}, [2], 0, Share(1, 0)),
        (3, {}, [0, 8, 8], 0, Share(4, 0)),
        (2, {"threads": 3}, [16], 0, Share(3, 0)),
        (2, {}, [16], 4, Share(1, 1)),
        (2, {"device": "cpu"}, [16], 4, Share(8, 0)),
        (2, {"quantization": "int8"}, [16], 4, Share(8, 0)),
    ],
)
def test_each_replica_gets_a_gpu_or_its_share_of_cores(replicas, options, node_cores, gpus, share):
    assert share_of(replicas, options, node_cores, gpus, can_grow=False) == share


def test_too_few_gpus_are_refused_unless_more_may_come():
    with pytest.raises(LoadError, match="there are 1 for 2: lower --replicas"):
        share_of(2, {}, [16], 1, can_grow=False)
    assert share_of(2, {"device": "cuda"}, [16], 0, can_grow=True) == Share(1, 1)


def test_a_replica_has_its_own_threads_and_trace(tmp_path):
    options = options_for(1, Share(4, 0), {"trace": str(tmp_path / "t.json"), "overlap": False})
    assert options == {"trace": str(tmp_path / "t-1.json"), "overlap": False, "threads": 4}
