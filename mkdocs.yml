# `make docs` copies the pages to build/pages, in the folders that their links expect.
site_name: tf_mixed
docs_dir: build/pages
site_dir: build/docs
exclude_docs: __pycache__/
use_directory_urls: false # so that it opens from the disk, without a server
strict: true
validation:
  anchors: warn
  unrecognized_links: warn

not_in_nav: /tutorials/ # their first page leads to them
nav:
  - Home: README.md
  - Start:
      - docs/float16.md
      - docs/choosing.md
      - notebooks/README.md
      - tutorials/README.md
  - Use:
      - docs/autocast.md
      - docs/large-models.md
      - docs/optimizers.md
      - docs/resuming.md
      - docs/diagnosis.md
      - docs/horovod.md
      - docs/horovod-advanced.md
      - tutorials/slurm/README.md
      - docs/deployment.md
      - docs/troubleshooting.md
      - docs/reference.md
  - Background:
      - CHANGELOG.md
      - docs/method.md
      - docs/evidence.md
      - docs/performance.md
      - docs/contributing.md
      - docs/internals.md

theme: readthedocs

hooks: [docs/public_names.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
