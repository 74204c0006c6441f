#!/bin/bash
# Becomes a real systemd with a logind that kills at logout, and with one service: the command given.
# Run it as process 1 of new mount and process namespaces.
# Usage: systemd.sh CGROUP MAY_LINGER COMMAND...
# It gets only the units written here, a control group of its own, and no way to change a sysctl.
set -eu
if [ "$1" != inside ]; then
    echo $$ > "$1/cgroup.procs"
    shift
    exec unshare --cgroup --ipc bash "$0" inside "$@"
fi
may_linger=$2
shift 2

mount --bind -o ro /proc/sys /proc/sys
mount -t tmpfs none /sys
mkdir -p /sys/fs/cgroup
mount -t cgroup2 none /sys/fs/cgroup
for folder in /run /etc/systemd /etc/pam.d /var/lib /var/log; do mount -t tmpfs none $folder; done
mkdir -p /run/dev /run/sshd /run/units /run/user-units /var/lib/systemd
[ "$may_linger" = yes ] || mount -t tmpfs -o ro none /var/lib/systemd
for device in null zero urandom tty; do cp -a /dev/$device /run/dev/; done
mount --bind /run/dev /dev
echo 0123456789abcdef0123456789abcdef > /run/machine-id
mount --bind /run/machine-id /etc/machine-id
hostname > /run/hostname
mount --bind /run/hostname /etc/hostname

printf '[Login]\nKillUserProcesses=yes\nKillExcludeUsers=nobody\nUserStopDelaySec=0\nNAutoVTs=0\n' \
    > /etc/systemd/logind.conf
printf '%s required pam_permit.so\n' auth account | tee /etc/pam.d/sshd > /etc/pam.d/systemd-user
echo 'session required pam_systemd.so' | tee -a /etc/pam.d/sshd >> /etc/pam.d/systemd-user

unit() { local name=$1; shift; printf '%s\n' '[Unit]' DefaultDependencies=no "$@" > "/run/$name"; }
unit user-units/default.target
unit user-units/exit.target Requires=exit.service After=exit.service # which a user's manager starts on TERM
unit user-units/exit.service SuccessAction=exit-force
unit units/default.target Wants=host.service
unit units/dbus.socket '[Socket]' ListenStream=/run/dbus/system_bus_socket
unit units/dbus.service Requires=dbus.socket After=dbus.socket '[Service]' \
    'ExecStart=/usr/bin/dbus-daemon --system --address=systemd: --nofork --nopidfile'
unit units/systemd-logind.service Requires=dbus.service After=dbus.service '[Service]' \
    Type=notify ExecStart=/lib/systemd/systemd-logind
unit units/user-runtime-dir@.service '[Service]' Type=oneshot RemainAfterExit=yes \
    'ExecStart=/lib/systemd/systemd-user-runtime-dir start %i'
unit units/user@.service Requires=user-runtime-dir@%i.service After=user-runtime-dir@%i.service \
    '[Service]' Type=notify User=%i PAMName=systemd-user Slice=user-%i.slice Delegate=yes \
    'Environment=SYSTEMD_UNIT_PATH=/run/user-units:/run/user/%i/systemd/transient' \
    Environment=SYSTEMD_GENERATOR_PATH=/none 'ExecStart=/lib/systemd/systemd --user'
unit units/host.service Requires=systemd-logind.service After=systemd-logind.service '[Service]' \
    "ExecStart=$*"

exec env -i container=test SYSTEMD_GENERATOR_PATH=/none \
    SYSTEMD_UNIT_PATH=/run/units:/run/systemd/transient /lib/systemd/systemd --log-target=null
