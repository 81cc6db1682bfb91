# The flags of sluice.service, as `sluice serve --help=all` lists them.
# `systemctl reload sluice` reads api-key and the ssl- files again. The rest need `systemctl restart sluice`.

model: Qwen/Qwen3-0.6B
# Or, in place of that line, several models:
# models: /etc/sluice/models.yaml

# host: 0.0.0.0
# port: 8000
# api-key: [change-me]
# ssl-certfile: /etc/sluice/cert.pem
# ssl-keyfile: /etc/sluice/key.pem
