from clinfer.replacement.failures import *  # noqa: F403
from clinfer.replacement.interface import *  # noqa: F403
