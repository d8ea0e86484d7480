site_name: keras-optx
site_description: Fused optimizers for Keras 3
theme:
  name: readthedocs
  highlightjs: false # It would be fetched from another site.
extra_css: [site.css]
markdown_extensions: [tables, fenced_code]
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            filters: ["!^_", "!^(rule|act|numbers|arguments|check|finish|number|average|keep|is_reported|.*_hyperparameter|settle_arguments|in_effect|call|build|compute_.*|on_.*|set_model|around|helpers|hide|place|.*_own_variables)$"]
            docstring_options:
              warnings: false # Most arguments are declared as class attributes, which it cannot see.
nav:
  - Getting started: index.md
  - Guides:
      - Choosing an optimizer: choosing.md
      - Use less memory: memory.md
      - Train embeddings: embeddings.md
      - Fine-tune: fine_tuning.md
      - Find out why a run diverges: diverging.md
      - Resume a run: saving.md
      - Use several devices: distributed.md
      - Come from Keras or another library: from_keras.md
      - Write an optimizer: rules.md
  - Reference:
      - Optimizers: optimizers.md
      - Groups and guards: groups.md
      - Saved state: state.md
      - Differences from other libraries: recipes.md
      - The arithmetic of a step: maths.md
      - Where a step runs: lowerings.md
      - Performance: performance.md
      - Support and troubleshooting: support.md
      - API: api.md
  - Working on keras-optx:
      - Architecture: architecture.md
      - Testing: testing.md
