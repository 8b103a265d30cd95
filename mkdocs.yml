site_name: jaxlstm
site_description: Fused recurrent cells and softmax for JAX
site_dir: build/site
use_directory_urls: false  # so that the pages can be read from a folder, with no server
theme:
  name: readthedocs
  highlightjs: false
extra_css: [style.css]

nav:
  - index.md
  - install.md
  - tutorial.md
  - faq.md
  - How to:
      - own-cell.md
      - ragged.md
      - reinforcement-learning.md
      - devices.md
      - mixed-precision.md
      - serving.md
      - gates.md
      - tensorboard.md
      - examples.md
  - Bring a model:
      - drop-ins.md
      - scanned-rnn.md
      - converting.md
      - onnx.md
      - other-libraries.md
      - migration.md
  - The operations:
      - api.md
      - softmax.md
      - vecmath.md
      - performance.md
  - GPUs:
      - gpu.md
      - auto.md
      - gpu-check.md
  - Reference:
      - reference/functions.md
      - reference/nnx.md
      - reference/linen.md
      - reference/convert.md
      - reference/tensorboard.md
      - reference/vecmath.md
  - Background:
      - glossary.md
      - architecture.md
      - cuda-kernels.md

validation:  # `make docs` turns each warning into an error
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true  # the theme has no colours for code
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            extensions: [tools/public_signatures.py]
            filters: ["!^_", "^__call__$"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_heading: true
            show_source: false
