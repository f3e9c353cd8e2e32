"""The script that a launched machine runs on its first boot."""

import shlex

NEEDS_EFA_FIX = "p5.4xlarge"

_EFA_FIX = """
# AWS's fix for NCCL over EFA on this size. It also needs EFA installer 1.43.1 or later.
echo FI_HMEM_DISABLE_P2P=1 >>/etc/environment
"""

_MIG = """
# MIG devices are lost at each boot, so a service makes them.
cat >/usr/local/bin/gpuledger-mig <<'END'
#!/bin/sh
nvidia-smi -mig 1
nvidia-smi --query-gpu=mig.mode.current --format=csv,noheader | grep -qv Enabled && exit 1
for gpu in $(nvidia-smi --query-gpu=index --format=csv,noheader); do
    for _ in 1 2 3 4 5 6 7; do
        nvidia-smi mig -i "$gpu" -cgi {profile} -C || break
    done
done
END
chmod 755 /usr/local/bin/gpuledger-mig
cat >/etc/systemd/system/gpuledger-mig.service <<'END'
[Unit]
Description=Create MIG devices
Before=gpuledger-agent.service
[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=/usr/local/bin/gpuledger-mig
[Install]
WantedBy=multi-user.target
END
systemctl enable gpuledger-mig
# Some GPUs enter MIG mode only after a reset, which in a virtual machine means a reboot.
systemctl start gpuledger-mig || needs_reboot=yes
"""

_WATCHDOG = """
# It ends itself after 30 minutes with no job and no server, even if the agent never starts.
cat >/usr/local/bin/gpuledger-watchdog <<'END'
#!/bin/sh
seen=/run/gpuledger-needed
if [ ! -e $seen ] || pgrep -u gpuledger-job >/dev/null 2>&1; then touch $seen; fi
[ -n "$(find $seen /var/lib/gpuledger-agent/needed -mmin -30 2>/dev/null)" ] || poweroff
END
chmod 755 /usr/local/bin/gpuledger-watchdog
cat >/etc/systemd/system/gpuledger-watchdog.service <<'END'
[Unit]
Description=End this machine once nothing needs it
[Service]
ExecStart=/bin/sh -c 'while sleep 30; do /usr/local/bin/gpuledger-watchdog; done'
Restart=always
[Install]
WantedBy=multi-user.target
END
systemctl enable --now gpuledger-watchdog
"""

_AGENT = """
export GPULEDGER_URL={url}
export GPULEDGER_TOKEN={token}
installer=$(mktemp)
for _ in $(seq 60); do
    printf 'header = "Authorization: Bearer %s"\\n' "$GPULEDGER_TOKEN" |
        curl -fsS --max-time 60 --config - -o "$installer" "$GPULEDGER_URL/agent/install.sh" &&
        sh "$installer" {flags} && break
    sleep 10
done
[ -z "$needs_reboot" ] || reboot
"""


def script(
    *, url: str, token: str, instance_type: str, mig_profile: str = "", for_a_run: bool = False
) -> str:
    flags = "--cloud aws"
    if for_a_run:
        flags += " --allow-runs" + (" --allow-runs-over-http" if url.startswith("http:") else "")
    return "".join(
        [
            "#!/bin/sh\nneeds_reboot=\n",
            _WATCHDOG if for_a_run else "",
            _EFA_FIX if instance_type == NEEDS_EFA_FIX else "",
            # Before the agent, whose hold on a GPU can block the change of mode.
            _MIG.format(profile=shlex.quote(mig_profile)) if mig_profile else "",
            _AGENT.format(url=shlex.quote(url), token=shlex.quote(token), flags=flags),
        ]
    )
