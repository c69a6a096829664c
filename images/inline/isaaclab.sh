mkdir -p /isaac-sim/kit/cache /isaac-sim/kit/data /isaac-sim/kit/logs
chmod 1777 /isaac-sim/kit/cache /isaac-sim/kit/data /isaac-sim/kit/logs
find /isaac-sim ! -type l \( ! -perm -o=r -o -perm -u=x ! -perm -o=x \) -exec chmod a+rX {} +
