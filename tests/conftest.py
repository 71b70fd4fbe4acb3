# Imported here, and not loaded as a plugin, so that these fixtures override pytest-celery's.
from harness.fixtures import *  # noqa: F403
