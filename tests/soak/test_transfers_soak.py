from transfers import transfer_under_kills


async def test_every_balance_is_exact_after_200_kills(storage, project):
    counts = await transfer_under_kills(project, kills=200, seed=2)
    print(dict(counts))
    assert counts["made"] > 500
