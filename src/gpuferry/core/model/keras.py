"""Which versions of Keras can `fit` under a distribution strategy."""

from __future__ import annotations

from gpuferry.core.system.errors import FerryError

LEGACY = "TF_USE_LEGACY_KERAS"
NOTE = "the script's tf.keras is tf_keras (Keras 2), since Keras 3 cannot `fit` under a strategy"
# The versions on which `_ferry_patches.py` gives a single worker's weights and logs.
# In 3.9 the weights do, and the validation loss does not.
MENDED = ((3, 10), (3, 16))


def refusal_under_servers() -> FerryError:
    return FerryError(
        "Keras 3 cannot `fit` under a parameter server, and its optimizers lose steps there",
        "tf.keras in place of `import keras`, for which ferry brings Keras 2; or no --ps",
    )
