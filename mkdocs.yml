site_name: jragged
site_description: Ragged arrays for JAX
strict: true
exclude_docs: "*.py*"
hooks: [docs/reference.py]

theme:
  name: readthedocs
  navigation_depth: 3

nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - Concepts: concepts.md
  - Everyday verbs: verbs.md
  - Functions of a row: vmap.md
  - Fusion: fusion.md
  - Run-time checks: checks.md
  - Devices and randomness: devices.md
  - Sharding: sharding.md
  - Files and batches: files.md
  - Other libraries: interop.md
  - Neural networks: nn.md
  - Performance: performance.md
  - GPUs and TPUs: accelerators.md
  - Limits: limits.md
  - Migrating: migrating.md
  - API reference: api.md

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/generated_functions.py]
            filters: ["!^_"]
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            members_order: source
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
