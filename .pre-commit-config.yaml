# Install with `scripts/run pre-commit install`. The hooks run in the project's .venv, so their versions match CI's.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: scripts/run ruff check --fix --force-exclude
        language: unsupported
        types: [python]
        require_serial: true
      - id: ruff-format
        name: ruff format
        entry: scripts/run ruff format --force-exclude
        language: unsupported
        types_or: [python, markdown]
        require_serial: true
      - id: lint-imports
        name: import layers
        entry: scripts/run lint-imports
        language: unsupported
        files: ^(relood/.*\.py|pyproject\.toml)$
        pass_filenames: false
      - id: mypy
        name: mypy
        entry: scripts/run mypy
        language: unsupported
        files: ^(relood/.*\.py|pyproject\.toml)$
        pass_filenames: false
      - id: mkdocs
        name: mkdocs build
        entry: scripts/run mkdocs build --strict
        language: unsupported
        files: ^(docs/|mkdocs\.yml$|relood/.*\.py$)
        pass_filenames: false
