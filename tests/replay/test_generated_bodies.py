import generated_bodies
import pytest


@pytest.mark.timeout(600)
def test_generated_bodies_resume_from_every_commit(project):
    totals = generated_bodies.check(project, range(10))
    assert totals["cuts"] > 30
    assert totals["compared"] > totals["cuts"]


def test_the_seeds_of_the_short_form_use_every_construct():
    def names(plan):
        return {plan[0]}.union(*map(names, plan[2:]))

    used = set().union(*(names(generated_bodies.plan_for(seed)) for seed in range(10)))
    assert used == {*generated_bodies.Player.SIMPLE, *generated_bodies.Player.COMPOUND}
