"""Methods compute each row's band before calibration. Pass an instance to set its parameters."""

from jaxcp.conformal.band import Band
from jaxcp.methods.absolute import Absolute
from jaxcp.methods.adaptive.method import Adaptive
from jaxcp.methods.base import Method, Need, Rule, Sample
from jaxcp.methods.jackknife_plus import JackknifePlus
from jaxcp.methods.knn import KNN
from jaxcp.methods.learned import Learned
from jaxcp.methods.linear import Linear
from jaxcp.methods.quantile import Quantile
from jaxcp.methods.spread import Spread
from jaxcp.models.base import Rows

METHODS: dict[str, type[Method]] = {
    "absolute": Absolute,
    "linear": Linear,
    "knn": KNN,
    "spread": Spread,
    "adaptive": Adaptive,
    "quantile": Quantile,
    "jackknife+": JackknifePlus,
}

__all__ = [
    "KNN",
    "METHODS",
    "Absolute",
    "Adaptive",
    "Band",
    "JackknifePlus",
    "Learned",
    "Linear",
    "Method",
    "Need",
    "Quantile",
    "Rows",
    "Rule",
    "Sample",
    "Spread",
]
