import platform
import subprocess
import sys

import pytest

from fineseg.engine import launch

COUNT_FAULTS_SCRIPT = """
import resource, runpy, sys

def count_reallocation_faults():
    bytearray(2**26)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    bytearray(2**26)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

print(count_reallocation_faults())
runpy.run_path(sys.argv[1])["disable_malloc_trimming"]()
print(count_reallocation_faults())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")
def test_freed_block_is_reused_without_page_faults():
    stdout = subprocess.check_output([sys.executable, "-c", COUNT_FAULTS_SCRIPT, launch.__file__])
    default_faults, *_, untrimmed_faults = stdout.split()  # importing mmseg also prints
    assert int(untrimmed_faults) < int(default_faults) / 10
