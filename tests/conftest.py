"""Every test runs strict, with seeded examples and a compile cache of its own."""

import atexit
import os
import shutil
import tempfile

from hypothesis import HealthCheck, settings

# Falling back to eager would pass any comparison with eager, so a fault has to raise.
os.environ["FIRESTEEL_STRICT"] = "1"
for name in ("FIRESTEEL_DISABLE", "FIRESTEEL_LOGS_OUT"):
    os.environ.pop(name, None)

os.environ["FIRESTEEL_CACHE_DIR"] = cache = tempfile.mkdtemp(prefix="firesteel-tests-")
atexit.register(shutil.rmtree, cache, ignore_errors=True)

# HYPOTHESIS_PROFILE=sweep tries many fresh examples in each test that sets no count of its own.
common = dict(deadline=None, database=None, suppress_health_check=list(HealthCheck), print_blob=True)
settings.register_profile("quick", derandomize=True, max_examples=25, **common)
settings.register_profile("sweep", derandomize=False, max_examples=500, **common)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))
