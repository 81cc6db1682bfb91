# None of the three needs a network. PYTHON needs PyTorch for `kernels`, which keeps the kit's libraries from it.
PYTHON ?= python3

.PHONY: correctness kernels serving
correctness serving:
	LD_LIBRARY_PATH="$(CURDIR)/lib:$$LD_LIBRARY_PATH" $(PYTHON) $@.py $(ARGS)

kernels:
	$(PYTHON) kernels.py $(ARGS)
