site_name: fastproto
site_description: Fast attention-based prototypical networks for PyTorch
use_directory_urls: false  # so that site/index.html opens without a server

theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from the network
  navigation_depth: 3

nav:
  - Start:
      - index.md
      - install.md
      - changelog.md
  - Speed up my model:
      - Tutorial: speed-up.md
      - ops.md
      - migration.md
      - gpu.md
      - performance.md
  - Run episodes:
      - Tutorial: episodes.md
      - heads.md
      - feature-maps.md
      - many-classes.md
  - Classify my texts:
      - Tutorial: classifier.md
      - data.md
  - Run FewRel experiments:
      - Tutorial: relations.md
      - models.md
      - own-models.md
      - commands.md
      - results.md
  - Reference:
      - reference/flags.md
      - reference/fastproto.md
      - reference/fastproto.models.md
      - reference/fastproto.episodes.md
      - reference/fastproto.data.md
      - reference/fastproto.compat.md
  - Contributing:
      - architecture.md
      - gpu-kernels.md

extra_css: [style.css]

exclude_docs: hooks/
not_in_nav: |
  examples/
  tables/

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

hooks:
  - docs/hooks/reference.py
  - docs/hooks/example_pages.py

markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight:
      noclasses: true
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_if_no_docstring: true
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            filters: ["!^_"]
            docstring_options:
              warnings: false  # one entry often describes several arguments
