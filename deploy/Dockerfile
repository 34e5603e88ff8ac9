# The server, on the CPU. Build it from the repository's root:
#   docker build -f deploy/Dockerfile -t abreast .
FROM python:3.11-slim

COPY . /tmp/abreast
RUN pip install --no-cache-dir /tmp/abreast && rm -r /tmp/abreast
RUN useradd --uid 10001 --home-dir /cache --create-home abreast

# Downloads go to /cache/huggingface. Packed weights and compiled kernels go to /cache/abreast.
ENV XDG_CACHE_HOME=/cache
VOLUME /cache
WORKDIR /cache
USER 10001
EXPOSE 8000

# The port opens only once the model has been downloaded and loaded.
HEALTHCHECK --start-period=30m --interval=30s --timeout=10s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]

ENTRYPOINT ["abreast", "serve", "--host", "0.0.0.0", "--port", "8000"]
CMD ["smollm2"]
