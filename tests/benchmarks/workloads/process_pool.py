"""The plain task rows on the standard library's ProcessPoolExecutor."""

from concurrent.futures import ProcessPoolExecutor

from measuring import duration, in_turn, main


def increment(value):
    return value + 1


def task_serial(count):
    with ProcessPoolExecutor(2) as pool:
        return in_turn(count, lambda: pool.submit(increment, 1).result())


def task_batch(count):
    def work():
        for future in [pool.submit(increment, index) for index in range(count)]:
            future.result()

    with ProcessPoolExecutor(2) as pool:
        return count / duration(work)


if __name__ == "__main__":
    main(globals())
