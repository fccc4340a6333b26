# docs/install.md says how to build and run this image.

# Any Debian 12 or 13 image.
ARG BASE=debian:bookworm-slim
# The same release of Debian, with Rust.
ARG BUILDER=rust:1.100-slim-bookworm

FROM ${BUILDER} AS build
RUN apt-get update && apt-get install -y --no-install-recommends \
    build-essential pkg-config libclang-dev libibverbs-dev librdmacm-dev libibumad-dev
WORKDIR /source
COPY . .
RUN cargo build --locked --release && packaging/deb target/release/millrace /package

FROM ${BASE}
COPY --from=build /package /package
RUN apt-get update && apt-get install -y --no-install-recommends /package/*.deb \
    && rm -rf /package /var/lib/apt/lists/*
VOLUME /var/lib/millrace
ENTRYPOINT ["millrace"]
CMD ["serve"]
