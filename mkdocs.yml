site_name: jaxmap
site_description: Batched MAP linear regression in JAX
theme: readthedocs
strict: true
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Start: index.md
  - model.md
  - batching.md
  - derivatives.md
  - posterior.md
  - statistics.md
  - likelihoods.md
  - tuning.md
  - constraints.md
  - labelled.md
  - accuracy.md
  - speed.md
  - benchmarks.md
  - kernels.md
  - storage.md
  - large-data.md
  - devices.md
  - estimators.md
  - migrating.md
  - reference.md
  - docstrings.md
  - architecture.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            inherited_members: true
            members_order: source
            filters: ["!^_"]
