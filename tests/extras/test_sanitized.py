"""A sample of the suite under the sanitizers. `python tests/sanitize.py` runs far more."""

import pytest
import sanitize
from forks import Process
from helpers import TESTS

pytestmark = pytest.mark.only("torch")

SAMPLE = [
    "optimizers/test_conformance.py::test_tensors_that_span_many_tasks_and_threads[native]",
    "step/test_half.py::test_a_half_variable_and_its_compensation_follow_float32[native-small_tables-Lamb-lazy-gradient_accumulation_steps]",
    "step/test_half.py::test_the_random_bits_depend_on_the_seed_and_not_on_the_lowering[large_tables]",
    "lowering/test_cuda.py::test_many_tensors_of_every_length_share_few_launches",
    "lowering/test_cuda.py::test_one_byte_slots_give_the_bits_that_the_cpu_does",
    "native/test_fuzz.py::test_programs",
]


@pytest.mark.slow
def test_the_passes_and_kernels_are_clean_and_an_overrun_would_be_seen():
    code = """
        import sys, pytest
        status = pytest.main(["-q", "-p", "no:cacheprovider", "--capture=sys", *sys.argv[1:]])
        print("status", int(status), flush=True)

        import torch
        from keras_optx.native import host_library
        indices, too_short = torch.zeros(100, dtype=torch.int64), torch.zeros(199, dtype=torch.int64)
        host_library.load().optx_order_rows(indices.data_ptr(), 100, 1, too_short.data_ptr())
    """
    process = Process(code, *(TESTS / name for name in SAMPLE), cold=True, **sanitize.environment())
    output, errors = process.communicate()
    assert f"{len(SAMPLE)} passed" in output, output + errors
    assert output.endswith("status 0\n")
    assert "heap-buffer-overflow" in errors
    assert "optx_order_rows" in errors
