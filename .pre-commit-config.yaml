# The hooks run the locked tools in .venv, so they download nothing. `make hooks` installs them.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --force-exclude
        language: unsupported
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --check --force-exclude
        language: unsupported
        types: [python]
      - id: import-layers
        name: import layers
        entry: .venv/bin/lint-imports --no-cache --no-logo
        language: unsupported
        files: ^(brats_lightning/.*\.py|pyproject\.toml)$
        pass_filenames: false
      - id: shellcheck
        name: shellcheck
        entry: .venv/bin/shellcheck
        language: unsupported
        files: ^\.ci/run$|\.(sh|sbatch)$
      - id: hadolint
        name: hadolint
        entry: .venv/bin/hadolint
        language: unsupported
        files: ^Dockerfile$
