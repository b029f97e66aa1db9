site_name: optax_kt
site_description: Learning-rate-free optimizers for JAX
theme:
  name: material
  font: false
nav:
  - Getting started: index.md
  - Choosing an optimizer: choosing.md
  - Moving from Adam: from-adam.md
  - Inside other libraries: hosts.md
  - Large, stacked and sharded models: large-models.md
  - How the step size is found: step-size.md
  - Averaging, constraints and experts: wrappers.md
  - Tracking a moving target: tracking.md
  - State, checkpoints and sharding: state.md
  - From coin to bound: theory.md
  - Differences from the lecture: lecture.md
  - Benchmarks: benchmarks.md
  - Adding a bettor or wrapper: extending.md
  - API reference: api.md
validation:
  anchors: warn
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.snippets:
      base_path: benchmarks/results
      check_paths: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
