import numpy as np
import pytest
from scipy import stats

from benchmarks import rqmc
from pgkq_actors.noise import SOBOL_DIMENSIONS, Noise, random_keys, sobol
from pgkq_learner.sac import action_normals


def table(total, width, steps, key=0, is_rqmc=True, places=None):
    noise = Noise([key], places or range(total), total, width, is_rqmc)
    return np.stack([noise.at(step) for step in steps], 1)


def test_scrambling_keeps_the_cells_that_scipys_sobol_points_share():
    """Owen's scrambling only renames each coordinate's leading digits."""
    dimensions = np.array([0, 1, 2, 700, SOBOL_DIMENSIONS - 1])
    plain = stats.qmc.Sobol(SOBOL_DIMENSIONS, scramble=False).random(64)[:, dimensions]
    gray = np.arange(64) ^ (np.arange(64) >> 1)
    ours = sobol(gray, dimensions, random_keys(np.random.default_rng(0), 5))
    for cells in 2, 4, 16:
        theirs, mine = (np.floor(points * cells) for points in (plain, ours))
        np.testing.assert_array_equal(theirs[:, None] == theirs, mine[:, None] == mine)


@pytest.mark.parametrize("is_rqmc", [True, False])
def test_one_episodes_numbers_are_uniform_and_independent(is_rqmc):
    """This is what keeps every estimate unbiased, whatever N and the episodes' lengths."""
    draws = np.array([table(5, 2, [0, 200], key, is_rqmc)[3].ravel() for key in range(1500)])
    assert min(stats.kstest(column, "uniform").pvalue for column in draws.T) > 0.001
    assert abs(np.corrcoef(draws.T) - np.eye(4)).max() < 0.09


@pytest.mark.parametrize("is_rqmc", [True, False])
def test_shards_get_their_rows_of_one_table(is_rqmc):
    parts = [table(11, 3, range(100), 4, is_rqmc, r) for r in (range(4), range(4, 5), range(5, 11))]
    np.testing.assert_array_equal(np.concatenate(parts), table(11, 3, range(100), 4, is_rqmc))


@pytest.mark.parametrize("total", [32, 24, 7])
def test_every_coordinate_is_stratified_past_sobols_last_dimension(total):
    steps = [0, SOBOL_DIMENSIONS // 6, SOBOL_DIMENSIONS, 99_999]
    for column in table(total, 6, steps).reshape(total, -1).T:
        assert len(set(np.floor(column * 2 ** np.ceil(np.log2(total))))) == total


def test_a_second_lap_of_the_sequence_is_no_copy_of_the_first():
    first, again = table(256, 1, [0, SOBOL_DIMENSIONS])[..., 0].T
    assert abs(np.corrcoef(first < 0.5, again < 0.5)[0, 1]) < 0.25


def test_each_state_gets_a_stratified_set_of_its_own_for_sac():
    normals = action_normals(np.random.default_rng(0), (8, 50, 2), rqmc=True).numpy()
    cells = np.sort(np.floor(8 * stats.norm.cdf(normals)), axis=0)
    assert (cells == np.arange(8)[:, None, None]).all()
    assert len(set(normals[0, :, 0])) == 50


def test_rqmc_finds_an_exact_value_with_far_less_error():
    assert rqmc.gain("LQR", 128, scrambles=8) > 3
    plain = rqmc.returns("Brownian", 64, 8, "random")
    assert plain.mean() == pytest.approx(rqmc.Brownian.value(), abs=3 * stats.sem(plain.ravel()))
