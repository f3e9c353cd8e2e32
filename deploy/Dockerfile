# From the repository's root: docker build --file deploy/Dockerfile --tag gpuledger .
FROM python:3.11-slim AS build
RUN python -m venv /opt/gpuledger
# The requirements first, so that a change to the code does not install them again.
COPY requirements.txt /source/
RUN /opt/gpuledger/bin/pip install --no-cache-dir --requirement /source/requirements.txt
COPY . /source
RUN /opt/gpuledger/bin/pip install --no-cache-dir --no-deps /source

FROM python:3.11-slim
RUN useradd --uid 10001 --home-dir /var/lib/gpuledger --no-create-home gpuledger \
    && install --directory --owner gpuledger --group gpuledger --mode 700 /var/lib/gpuledger
COPY --from=build /opt/gpuledger /opt/gpuledger
ENV PATH=/opt/gpuledger/bin:$PATH GPULEDGER_HOME=/var/lib/gpuledger PYTHONUNBUFFERED=1
USER 10001
WORKDIR /var/lib/gpuledger
VOLUME /var/lib/gpuledger
EXPOSE 8000
# The start period leaves time to migrate. http.client, unlike urllib, ignores HTTP_PROXY.
HEALTHCHECK --interval=15s --timeout=10s --start-period=5m \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/healthz'); exit(c.getresponse().status != 200)"]
CMD ["gpuledger", "serve", "--host", "0.0.0.0", "--port", "8000"]
