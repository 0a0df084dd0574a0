PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n 2 --dist loadgroup
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

.PHONY: demo docs course bert horovod test slow-test tutorials-test notebooks course-test full-test colab-test slurm-test nccl-test lint bench counts evidence

demo: .venv/demo
	$(BIN)/tf-mixed demo

# The reference imports Horovod, for the docstrings of the names that it hands on.
docs: .venv/docs horovod
	rm -rf build/pages
	mkdir -p build/pages
	cp -R README.md CHANGELOG.md docs notebooks tutorials build/pages
	$(BIN)/mkdocs build

course: .venv/course

bert: .venv-bert/installed

horovod: .venv/horovod

# On tiny models, LLVM's optimizer takes longer than it saves. XLA's own passes, which reorder
# arithmetic, still run. The tutorials and the notebooks get both.
QUICK_XLA := XLA_FLAGS="--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"

test: .venv/test horovod
	$(QUICK_XLA) $(PYTEST) -m "not slow and not full"

slow-test: .venv/test horovod
	$(QUICK_XLA) $(PYTEST) -m "slow and not full"

tutorials-test: .venv/test horovod
	$(PYTEST) -m "not full" tests/tutorials/scripts.py

# The executed copies go to build/notebooks.
notebooks: .venv/test horovod
	$(PYTEST) -m "not full" tests/notebooks/execute.py

# The two above in one run, in which the longest notebook leaves no core idle.
course-test: .venv/test horovod
	$(PYTEST) -m "not full" tests/notebooks/execute.py tests/tutorials/scripts.py

# All that CI has no time for.
full-test: .venv/test horovod bert
	$(QUICK_XLA) $(PYTEST) -m full
	$(PYTEST) -m full tests/tutorials/scripts.py tests/notebooks/execute.py

# `make test` on Colab's versions, less Horovod. TensorFlow 2.20 fails to import the newest NumPy.
COLAB_PYTHON ?= python3.13
colab-test: .venv-colab/installed
	$(QUICK_XLA) $(PYTEST:.venv/%=.venv-colab/%) -m "not slow and not full and not newest" \
		--ignore-glob "*/horovod" --ignore tests/compat/test_horovod.py

.venv-colab/installed: setup.py
	$(COLAB_PYTHON) -m venv .venv-colab
	.venv-colab/bin/pip install --quiet --editable ".[test]" \
		"tensorflow==2.20.*" "keras==3.13.*" "numpy<2.3"
	touch $@

slurm-test: .venv/test horovod
	tests/slurm/run

# Needs micromamba, and no GPU. The compiler is conda-forge's, and NCCL is pip's, as it comes with
# `tensorflow[and-cuda]`.
nccl-test: export HOROVOD_GPU_OPERATIONS = NCCL
nccl-test: export HOROVOD_CUDA_HOME = $(CURDIR)/.venv-nvcc
nccl-test: export HOROVOD_BUILD_CUDA_CC_LIST = 70,90
nccl-test: .venv-nvcc/bin/nvcc
	$(PYTHON) -m venv .venv-nccl
	.venv-nccl/bin/pip install --quiet . nvidia-nccl-cu12
	.venv-nccl/bin/tf-mixed install-horovod
	.venv-nccl/bin/python -c 'import tf_mixed.horovod as hvd; assert hvd.nccl_built()'

.venv-nvcc/bin/nvcc:
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv-nvcc --channel conda-forge \
		cuda-version=12.9 cuda-nvcc-impl cuda-cudart-dev cuda-cudart-static

lint: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/bench horovod
	$(BIN)/python -m benchmarks

COUNTED ?= convnet transformer frozen residual bottleneck gated lora generate resnet50
METHODS ?= float32 stock per-layer autocast
STORED ?= float16 autocast-float16 autocast-bfloat16 autocast-int8 autocast-int4
PLAIN ?= residual transformer
PREDICTED ?= residual transformer
CARDS ?= H200 V100 T4
LONG ?= long 8B
# Each export takes 10 GB of memory, and so a process of its own.
EXPORT_8B := $(BIN)/python -m benchmarks.counts.long_texts build/counts/8B --size 8B --weights int4 \
	--length 4096 --methods
counts: .venv/demo .venv-cuda/installed
	rm -rf build/counts
	$(if $(COUNTED),$(BIN)/python -m benchmarks.counts.export build/counts --gpu --models $(COUNTED) \
		--methods $(METHODS) $(STORED))
	$(if $(PLAIN),$(BIN)/python -m benchmarks.counts.plain_graphs build/counts --models $(PLAIN))
	$(if $(PREDICTED),$(BIN)/python -m benchmarks.counts.export build/counts --gpu --predict \
		--models $(PREDICTED) --methods float32 stock autocast autocast+measuring)
	$(if $(filter long,$(LONG)),$(BIN)/python -m benchmarks.counts.long_texts build/counts/long)
	.venv-cuda/bin/python -m benchmarks.counts build/counts/* --cards $(CARDS)
	$(if $(filter 8B,$(LONG)),$(EXPORT_8B) autocast+recompute && $(EXPORT_8B) autocast+float32 \
		&& .venv-cuda/bin/python -m benchmarks.counts build/counts/8B --cards T4)

evidence: course
	$(BIN)/python -m benchmarks.quality.evidence

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Each of these files records that the extra of its name is installed.
.venv/demo .venv/docs .venv/course .venv/test .venv/bench: setup.py | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$(@F)]"
	touch $@

.venv/horovod: .venv/demo $(wildcard tf_mixed/cli/horovod_setup/*.*)
	$(BIN)/tf-mixed install-horovod
	touch $@

# A layer over .venv: it has a Keras of its own, and shares TensorFlow and the build of Horovod.
.venv-bert/installed: tutorials/requirements-bert.txt | .venv/course
	$(BIN)/python -m venv .venv-bert
	echo "import site; site.addsitedir(r'''$$($(BIN)/python $(SITE_PACKAGES))''')" \
		> "$$(.venv-bert/bin/python $(SITE_PACKAGES))/below.pth"
	.venv-bert/bin/pip install --quiet --requirement $<
	touch $@

# XLA's compiler for NVIDIA cards, 3 GB. Its CUDA libraries must stay away from TensorFlow.
.venv-cuda/installed:
	$(PYTHON) -m venv .venv-cuda
	.venv-cuda/bin/pip install --quiet "jax[cuda12]==0.10.2"
	touch $@
