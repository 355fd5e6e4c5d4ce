# The image of `cargo xtask dist`, for those who build with an engine: docker build --tag tidegate .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo xtask dist --native \
    && mkdir /out \
    && tar --extract --strip-components=1 --directory=/out --file target/dist/tidegate-*-linux.tar.gz

FROM scratch
COPY --from=build /out/bin/tidegate /usr/bin/tidegate
ENV PATH=/usr/bin
ENTRYPOINT ["/usr/bin/tidegate"]
