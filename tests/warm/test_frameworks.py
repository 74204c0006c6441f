import pytest

from tests.bed import needs

pytestmark = pytest.mark.heavy

DRAWS = {
    "tensorflow": (
        "import tensorflow as tf",
        "tf.random.normal([]), tf.random.get_global_generator().normal([]),"
        " tf.keras.initializers.RandomNormal()([])",
        "tf.keras.utils.set_random_seed(7)",
        "tf.reduce_sum(tf.keras.layers.Dense(64)(tf.random.normal([64, 64])))",
    ),
    "torch": (
        "import torch",
        "torch.rand([]),",
        "torch.manual_seed(7)",
        "torch.nn.Linear(64, 64)(torch.rand(64, 64)).sum().item()",
    ),
    "jax": (
        "import jax",
        "jax.random.normal(jax.random.key(random.getrandbits(31))),",
        "key = jax.random.key(7)",
        "(jax.random.normal(key, (64, 64)) @ jax.random.normal(key, (64, 64))).sum()",
    ),
}


@pytest.mark.parametrize("framework", DRAWS)
def test_unseeded_draws_differ_and_seeded_results_equal_a_cold_jobs(lab, framework):
    importing, draws, seeding, result = DRAWS[framework]
    lab.write(
        "train.py",
        f"""\
        import random, numpy.random
        {importing}
        print(*map(float, (random.random(), numpy.random.rand(), {draws})))
        {seeding}
        print(float({result}), numpy.linalg.norm(numpy.ones((300, 300)) @ numpy.ones((300, 300))))
        """,
    )
    python = f"--python={needs.framework(framework)}"

    first, second, cold = (
        lab.ferry("run", python, *flag, "train.py") for flag in (["--warm"], ["--warm"], [])
    )

    assert "starting cold" not in first.stderr and f"importing {framework}" in first.stderr
    assert "starting cold" not in second.stderr and "importing" not in second.stderr
    drawn, computed = zip(
        *(each.stdout.splitlines() for each in (first, second, cold)), strict=True
    )
    assert not set(drawn[0].split()) & set(drawn[1].split())
    assert len(set(computed)) == 1
