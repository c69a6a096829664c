description: For a build stage. Writes a script that fails in an image that lacks a system library which the built files load

params:
  of: {description: The directory that holds the files}
  to: {description: The script. What it checks already stays in it}

steps:
  - copy: {from: source/needed-libraries.sh, to: /src/}
  - run: sh /src/needed-libraries.sh ${{ params.of | quote }} ${{ params.to | quote }}
