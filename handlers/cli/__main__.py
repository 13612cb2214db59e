"""Run `djl-llm` as `python -m handlers.cli`."""

from handlers.cli import main

if __name__ == "__main__":
    main()
