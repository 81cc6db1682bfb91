FROM debian:12 AS build
RUN apt-get update && apt-get install -y --no-install-recommends make
COPY . /source
RUN make -C /source deb

FROM debian:12-slim
COPY --from=build /source/build/dist/*.deb /tmp/
RUN apt-get update && apt-get install -y --no-install-recommends /tmp/*.deb libavformat59 && rm -rf /tmp/*.deb /var/lib/apt/lists/*
COPY --from=build /root/.cache/sluice-dev/cuda/nvidia/nccl/lib/libnccl.so.2 /usr/lib/
COPY --from=build /root/.cache/sluice-dev/cuda/nvidia_nccl_cu13-*.dist-info/licenses/License.txt /usr/share/doc/nccl/
# With `docker run --gpus`, this has the NVIDIA runtime mount libcuda.so.1.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 8000
# As with vLLM's image, the container's arguments are those of `serve`.
ENTRYPOINT ["sluice", "serve", "--host", "0.0.0.0"]
