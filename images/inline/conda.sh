cd /opt/conda
shopt -s globstar 2>/dev/null || :
IFS=
for pattern in include share/doc share/man 'lib/*.a'; do rm -rf ./$pattern; done
