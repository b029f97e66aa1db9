"""With nothing tuned, how does an optimizer compare with Adam tuned for each task?

Run `python -m benchmarks.quality --help` from the repository root. To try an optimizer of your own:

    from benchmarks.quality.tasks import TASKS
    from benchmarks.quality.training import train

    runs = train(TASKS["autoencoder"], lambda rate, steps: optax.adam(rate), rates=[1e-3, 1e-2])
    runs.final  # shape (rates, seeds)

A factory also gets the task's `settings` as keywords: `weight_decay`, on the language models.
Choose defaults on the "dev" tasks alone, so that the "held-out" tasks stay a fair test.
"""
