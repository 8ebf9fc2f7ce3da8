# docker build -f deploy/Dockerfile -t tutti .
FROM golang:1.26-bookworm AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
RUN CGO_ENABLED=0 go build -buildvcs=false -trimpath -o /out/ ./cmd/tutti ./examples/anywhere && make install DESTDIR=/out/root

FROM debian:bookworm-slim
# RDMA needs these packages. CUDA needs only the driver, which the container runtime provides.
RUN apt-get update && apt-get install -y --no-install-recommends libibverbs1 ibverbs-providers && rm -rf /var/lib/apt/lists/*
COPY --from=build /out/tutti /out/anywhere /usr/local/bin/
COPY --from=build /out/root/ /
RUN ldconfig
USER 65534
CMD ["tutti", "doctor"]
