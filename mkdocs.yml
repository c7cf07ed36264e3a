site_name: jaxcp
nav:
  - Start:
      - Getting started: index.md
      - Your data: data.md
      - Command line: command-line.md
      - Coming from other libraries: migrating.md
  - Tasks:
      - Boosted trees and other models: boosted-models.md
      - Time series and drift: drift.md
      - Imbalanced classes: imbalanced.md
      - Skewed targets and distributions: distributions.md
      - Coverage within categories: categories.md
      - Several targets: several-targets.md
      - Decisions: decisions.md
      - Standard errors: standard-errors.md
      - Evaluation: evaluation.md
      - Tuning: tuning.md
      - Serving: serving.md
      - Large batches and GPUs: large-batches.md
      - Differentiable calibration: differentiable.md
  - Methods and evidence:
      - Choosing a method: methods.md
      - The adaptive method: adaptive.md
      - The coverage audit: coverage.md
      - The paper's study: paper.md
      - Performance: performance.md
  - Reference:
      - Limits: limits.md
      - The model file: model-file.md
      - Architecture: architecture.md
      - API reference: api.md
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            inherited_members: true
            docstring_options:
              warn_unknown_params: false
              warn_missing_types: false
