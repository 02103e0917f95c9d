"""What a step asks of the CUDA driver, for each family of models."""

import pytest

from gpu_steps import DECODINGS

MOST_BYTES_READ_FOR_A_SEQUENCE = 4096


@pytest.mark.parametrize("decoding", DECODINGS)
def test_a_steady_decoding_step_is_one_upload_one_graph_and_one_small_read(model_run, decoding):
    steps = model_run.steps.decoding[decoding]
    assert {(step.uploads, step.graphs, step.downloads) for step in steps} == {(1, 1, 1)}
    assert {(step.launches, step.waits) for step in steps} == {(0, 1)}
    sequences = DECODINGS[decoding].get("n", 1)
    assert max(step.bytes_down for step in steps) <= sequences * MOST_BYTES_READ_FOR_A_SEQUENCE


def test_a_prefill_step_waits_only_for_its_result(model_run):
    step = model_run.steps.prefill
    assert (step.waits, step.downloads) == (1, 1)
    assert step.bytes_down <= MOST_BYTES_READ_FOR_A_SEQUENCE
