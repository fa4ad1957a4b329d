site_name: allstep
site_description: Exact data-parallel training for PyTorch
site_dir: build/site
use_directory_urls: false # The site then opens from the disk too.

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - Home: index.md
  - Getting started:
      - install.md
      - tutorial.md
      - choosing.md
      - concepts.md
  - With existing code:
      - migrating.md
      - frameworks.md
      - torch-distributed.md
  - Your own loop:
      - training.md
      - losses.md
      - loading-data.md
      - evaluation.md
      - optimizers.md
      - micro-batches.md
      - large-models.md
      - memory.md
      - batch-norm.md
      - checkpoints.md
      - communication.md
      - cpp.md
  - From a config:
      - trainer.md
      - tables.md
      - data.md
      - python-models.md
      - custom-tasks.md
      - config.md
  - Running jobs:
      - launcher.md
      - clusters.md
      - slow-networks.md
      - elastic.md
      - security.md
  - When something is wrong:
      - troubleshooting.md
      - verify.md
      - exactness.md
      - profiling.md
  - Reference:
      - reference.md
      - reference-adapters.md
      - compatibility.md
      - performance.md
      - checkpoint-format.md
      - architecture.md

hooks: [scripts/mkdocs_hooks.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      # Headings get the anchors that a git host gives them.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            allow_inspection: false # The binding is read from _core.pyi, so nothing has to be built.
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            filters: ["!^_"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
