"""Every name of the module `onnxruntime`."""

from clinfer.api.compat import ModelMetadata as ModelMetadata
from clinfer.api.compat import NodeArg as NodeArg
from clinfer.api.options import *  # noqa: F403
from clinfer.replacement.functions import *  # noqa: F403
from clinfer.replacement.session import *  # noqa: F403
from clinfer.replacement.values import *  # noqa: F403
from clinfer.replacement.values import IOBinding

SessionIOBinding = IOBinding
