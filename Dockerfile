# docker build -t megatron-mpo .
ARG BASE=nvcr.io/nvidia/pytorch:26.08-py3
FROM ${BASE}
COPY . /opt/megatron_mpo
WORKDIR /opt/megatron_mpo
RUN python tools/install_beside_torch.py
