# torch's wheels bring CUDA with them, so the base needs only Python 3.14 or later. Run it with `--gpus all`.
ARG BASE_IMAGE=python:3.14-slim
# hadolint ignore=DL3006
FROM ${BASE_IMAGE} AS brats
# Another release than the locked one, such as torch==2.15.0.
ARG TORCH=

ENV PATH=/opt/venv/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

# torch.compile builds its GPU launchers with a C compiler.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*

# This layer changes only with the dependencies. Each torch release pins its own CUDA libraries.
WORKDIR /opt/source
COPY pyproject.toml constraints.txt ./
RUN python3 -m venv /opt/venv \
    && python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" > requirements.txt \
    && echo "$TORCH" >> requirements.txt \
    && if [ -n "$TORCH" ]; then sed -Ei '/^(torch|triton|cuda-.*|nvidia-.*)==/d' constraints.txt; fi \
    && pip install --no-cache-dir --constraint constraints.txt --requirement requirements.txt

COPY README.md .
COPY configs configs
COPY slurm slurm
COPY brats_lightning brats_lightning
RUN pip install --no-cache-dir --no-deps . \
    && useradd --create-home --uid 1000 brats \
    && install -d -o brats -g brats /work

# The cache goes with the runs, so that it outlives the container and works under any --user.
ENV XDG_CACHE_HOME=/work/.cache \
    XDG_CONFIG_HOME=/work/.config \
    USER=brats
USER 1000
WORKDIR /work
ENTRYPOINT ["brats"]
CMD ["--help"]

# `--build-context checkpoints=DIR` replaces this stage. Without it, the name would be pulled from a registry.
FROM scratch AS checkpoints

FROM brats AS challenge
# The organisers mount /output, and its owner is unknown.
# hadolint ignore=DL3002
USER 0
COPY --from=checkpoints /*.ckpt /opt/checkpoints/
# A checkpoint that can't be loaded fails the build instead of the entry.
RUN chmod -R a+rX /opt/checkpoints \
    && python -c "import glob, brats_lightning; brats_lightning.Segmenter(glob.glob('/opt/checkpoints/*'), device='cpu')"
# Nobody reads a refusal there and a missing mask scores 0, so the input checks are off.
ENTRYPOINT ["sh", "-c", "exec brats predict --ckpt_path /opt/checkpoints/*.ckpt --data.root /input --output /output --submission --input_checks false \"$@\"", "brats"]
CMD []

# The last stage is the default target.
FROM brats
