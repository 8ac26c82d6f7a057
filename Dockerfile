# PyPI's torch brings the CUDA libraries, so the image uses a GPU when it is given one, and otherwise the CPU.
FROM python:3.12-slim-bookworm

# On a GPU, torch builds some kernels with gcc as it runs.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends curl gcc libc6-dev tini \
    && rm -rf /var/lib/apt/lists/*

COPY requirements.txt constraints.txt /src/
# monailabel depends on sam2, which this app never runs.
RUN SAM2_BUILD_CUDA=0 pip install --no-cache-dir --requirement /src/requirements.txt --constraint /src/constraints.txt
COPY . /src/
RUN pip install --no-cache-dir --no-deps /src

RUN useradd --uid 1000 vessel-tumor && install --directory --owner vessel-tumor --mode 700 /data
USER 1000
# An archive's workspace goes under XDG_DATA_HOME. USER and HOME serve a `--user` that /etc/passwd lacks.
ENV XDG_DATA_HOME=/data USER=vessel-tumor HOME=/tmp
VOLUME /data
WORKDIR /data
EXPOSE 8000

# The second request is for a server with --tls-cert.
HEALTHCHECK --start-period=5m --timeout=20s \
    CMD curl -fsS --noproxy '*' http://127.0.0.1:8000/health || curl -fsSk --noproxy '*' https://127.0.0.1:8000/health

# tini passes signals on, and reaps the processes that a stopped training run leaves.
ENTRYPOINT ["tini", "--", "vessel-tumor"]
# Until an account exists, the server refuses every request from outside the container.
# Then it takes passwords without TLS only from those who ask for 127.0.0.1 or localhost, as the host does.
CMD ["serve", "/data", "--host", "0.0.0.0", "--plain-http", "localhost"]
