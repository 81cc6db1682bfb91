# The router's image: docker build -t sluice-router deploy
FROM python:3.11-slim
RUN pip install --no-cache-dir vllm-router==0.1.17
COPY router /usr/local/bin/
USER nobody
EXPOSE 30000
ENTRYPOINT ["router", "--host", "0.0.0.0"]
