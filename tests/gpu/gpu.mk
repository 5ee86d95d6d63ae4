# The GPU checks use the torch that the machine has, and download nothing. docs/gpu.md describes them.
PYTHON ?= python3
GPU_PYTHON_VERSION ?= 3.12
GPU_ARCH ?= x86_64
GPU_PACKAGES ?= msgspec xxhash packaging
GPU_WHEELS := .gpu-wheels
GPU_SITE := build/gpu-site
GPU_PYTHON = PYTHONPATH="$(GPU_SITE)$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON)

.PHONY: test-gpu gpu-wheels

test-gpu:
	@for package in $(GPU_PACKAGES); do \
	    $(GPU_PYTHON) -c "import $$package" 2>/dev/null || \
	    $(PYTHON) -m pip install --quiet --disable-pip-version-check --no-index --no-deps --upgrade \
	        --find-links $(GPU_WHEELS) --target $(GPU_SITE) $$package || \
	    { echo "$(PYTHON) lacks $$package. Run 'make gpu-wheels' on a connected machine, and copy $(GPU_WHEELS)/ here." >&2; exit 2; }; \
	done
	@$(GPU_PYTHON) -m tests.gpu $(ARGS)

gpu-wheels:
	$(PYTHON) -m pip download --quiet --disable-pip-version-check --no-deps --only-binary=:all: \
	    --python-version $(GPU_PYTHON_VERSION) --platform manylinux_2_28_$(GPU_ARCH) \
	    --platform manylinux2014_$(GPU_ARCH) --dest $(GPU_WHEELS) $(GPU_PACKAGES)
