"""`python -m dist_ckpt` is the `dist-ckpt` command."""

from dist_ckpt.cli import main

if __name__ == "__main__":
    main()
