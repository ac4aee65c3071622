import json
from operator import is_

from headrace.api.formats import requested_format


def test_bodies_with_the_same_labels_hold_one_copy_of_them():
    labels = [f"label {number}" for number in range(1500)]
    first, second = (json.loads(json.dumps({"choice": labels})) for _ in range(2))
    assert requested_format(first)[0] == requested_format(second)[0] == {"choice": labels}
    assert all(map(is_, first["choice"], second["choice"]))


def test_what_is_no_list_of_strings_is_left_for_the_engine_to_refuse():
    assert requested_format({"choice": ["a", ["b"]]})[0] == {"choice": ["a", ["b"]]}
