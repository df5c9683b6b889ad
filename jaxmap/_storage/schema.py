"""The records of the stored format. These names are fixed, whatever the classes come to be called.

A change to a record needs a new `VERSION`, and a migration of the older ones in `state`.
"""

from jaxmap._api.posterior_result import Choices, Given, Memory, Posterior
from jaxmap._data.summary import Means, Sums
from jaxmap._linalg.pairs import Pair
from jaxmap._model.likelihoods.bernoulli import Bernoulli
from jaxmap._model.likelihoods.huber import Huber
from jaxmap._model.likelihoods.negative_binomial import NegativeBinomial
from jaxmap._model.likelihoods.poisson import Poisson
from jaxmap._model.likelihoods.unknown_noise import UnknownNoise
from jaxmap._model.priors.bounded import Bounded
from jaxmap._model.priors.elastic_net import ElasticNet
from jaxmap._model.priors.gaussian import Gaussian
from jaxmap._model.priors.group_laplace import GroupLaplace
from jaxmap._model.priors.laplace import Laplace
from jaxmap._model.results import Fit
from jaxmap._model.significance import Significance
from jaxmap._model.tuning_results import Path, Tuned
from jaxmap._posterior.design import Rows, Scatter
from jaxmap._posterior.estimate import ResidualSums
from jaxmap._posterior.noise import Noise
from jaxmap._solvers.fista import FistaState
from jaxmap._streaming.ragged import Padded
from jaxmap._streaming.summary import RowSummary

VERSION = 1

# A record's class, and the stored names of its fields in their order.
Record = tuple[type, str]

# These hold the user's own arrays, which are cast to the data's dtype when they are used.
INPUTS: dict[str, Record] = {
    "Gaussian": (Gaussian, "loc scale cov precision"),
    "Laplace": (Laplace, "loc scale positive"),
    "ElasticNet": (ElasticNet, "loc laplace_scale gaussian_scale positive"),
    "GroupLaplace": (GroupLaplace, "groups loc scale"),
    "Bounded": (Bounded, "prior lower upper total"),
    "UnknownNoise": (UnknownNoise, "scale dof"),
    "Huber": (Huber, "threshold"),
    "Bernoulli": (Bernoulli, ""),
    "Poisson": (Poisson, ""),
    "NegativeBinomial": (NegativeBinomial, "dispersion"),
    "Padded": (Padded, "X y sample_weight labels"),
}
PUBLIC = INPUTS | {
    "Fit": (Fit, "coef intercept status num_steps optimality noise_scale link"),
    "Path": (Path, "scales fit"),
    "Tuned": (Tuned, "prior noise_scale score status at_edge fit"),
    "Posterior": (Posterior, "mean intercept status log_evidence state options"),
    "Significance": (Significance, "effect std statistic dof log_p_value"),
    "RowSummary": (RowSummary, "sums"),
    "fista state": (FistaState, "iterate momentum steps"),
}
RECORDS = PUBLIC | {
    "two floats": (Pair, "high low"),
    "sums of products": (Sums, "weight x y xx xy yy merges rows log_weights"),
    "column means": (Means, "anchor offset size valid"),
    "posterior options": (Choices, "fit_intercept chunk_size"),
    "posterior state": (Memory, "std residual noise design model"),
    "posterior noise": (Noise, "scale dof rows residual_scale residual_dof least_scale"),
    "posterior model": (Given, "prior noise_scale unknown_noise likelihood"),
    "residual sums": (ResidualSums, "y_mean correlations squares"),
    "design rows": (Rows, "X sample_weight autocorrelation"),
    "design root": (Scatter, "root tangent mean weight rows log_weights"),
}
