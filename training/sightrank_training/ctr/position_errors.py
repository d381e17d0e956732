"""Measures what a fitted model's position effects still owe to the ads that were put there.

Better ads get better slots, and a slot's bias is learnt far sooner than each ad's. So until every ad is
learnt in full, the slots keep some of their ads' appeal. Comparing each ad only with itself leaves that out.
"""

import numpy as np
from scipy.sparse import csr_array

from sightrank.arrays import Array
from sightrank.evaluation import Predictions
from sightrank_training.ctr.calibration import beyond_noise
from sightrank_training.ctr.posterior import ID_BIAS_SCALE


def position_errors(rows: Predictions, positions: Array) -> tuple[Array, Array]:
    """The distinct positions, and what to add to each one's effect, as far as that is not noise.

    It takes one Newton step of a regression on `P` positions and `A` ads, in which the ads are solved for.
    """
    distinct, slots = np.unique(positions, return_inverse=True)
    ads = np.unique(rows.ad, return_inverse=True)[1]
    slopes, curvatures = (
        csr_array((rows.weight * each, (slots, ads)))
        for each in (rows.click - rows.pctr, rows.pctr * (1 - rows.pctr))
    )
    shares = curvatures / (curvatures.sum(0) + ID_BIAS_SCALE**-2)  # [P, A]: how far each ad follows a slot
    evidence = curvatures.sum(1)
    covariance = np.linalg.inv(np.diag(evidence + 1) - (shares @ curvatures.T).toarray())
    against_average = np.eye(len(distinct)) - evidence / evidence.sum()
    errors = against_average @ covariance @ (slopes.sum(1) - shares @ slopes.sum(0))
    return distinct, beyond_noise(errors, np.diag(against_average @ covariance @ against_average.T))
