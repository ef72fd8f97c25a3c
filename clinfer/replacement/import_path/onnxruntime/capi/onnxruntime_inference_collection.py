from clinfer.replacement.interface import *  # noqa: F403
from clinfer.replacement.session import InferenceSession

Session = InferenceSession
