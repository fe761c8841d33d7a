# From the top of the repository: docker build -f tools/packaging/docker/Dockerfile -t ringwake .
# A container needs the seccomp profile that seccomp.sh makes.
FROM rust:1-bookworm AS build
COPY . /source
RUN cargo install --locked --path /source/tools --root /built

FROM debian:bookworm-slim
RUN useradd --system --uid 900 --user-group --home-dir /var/lib/ringwake ringwake \
    && install -d -m 700 -o ringwake -g ringwake /var/lib/ringwake
COPY --from=build /built/bin/ringwake /usr/bin/ringwake
USER ringwake
WORKDIR /var/lib/ringwake
VOLUME /var/lib/ringwake
EXPOSE 9092
ENTRYPOINT ["ringwake"]
# One broker, for clients on the container's host.
CMD ["serve", "--override", "log.dirs=/var/lib/ringwake", "--override", "listeners=PLAINTEXT://:9092", \
     "--override", "advertised.listeners=PLAINTEXT://127.0.0.1:9092"]
