find /root /isaac-sim -maxdepth 1 -name .bashrc \
    -exec sed -i "\$a unalias isaaclab python python3 pip pip3 tensorboard 2>/dev/null || :" {} +
