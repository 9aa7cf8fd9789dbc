import numpy as _np

from cupy._compute import lifted as _lifted

norm = _lifted(_np.linalg.norm)
