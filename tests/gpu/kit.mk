# DEVICE is as for --device, and MODEL a folder or GGUF file to measure.
.PHONY: test-gpu
test-gpu:
	LD_LIBRARY_PATH="$(CURDIR)/lib:$$LD_LIBRARY_PATH" python3 check.py --device "$(or $(DEVICE),auto)" \
	  --model "$(or $(MODEL),model)"
