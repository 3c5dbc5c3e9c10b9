# Keeps an app's count of continuations, as the number of times that this pod has failed. Its Job
# ignores evictions, so the count outlasts them. The leader sends the count that it wants kept, or
# `end`, and gets the count back. render/counter.py sets the variables.
cd /.asyncjobx || exit
/bin/busybox mkdir -p bin www/cgi-bin && /bin/busybox --install -s bin || exit
export PATH=/.asyncjobx/bin
echo $uid $failures >count
cat >www/cgi-bin/$uid <<'CGI'
#!/.asyncjobx/bin/sh
read -r uid count </.asyncjobx/count
case $QUERY_STRING in
end) : >/.asyncjobx/end ;;
'' | *[!0-9]* | ??????????*) exit ;;
*) [ $QUERY_STRING -gt $count ] && : >/.asyncjobx/raised ;;
esac
[ -e /.asyncjobx/raised ] && count=$((count + 1))
: >/.asyncjobx/asked
printf 'Content-Type: text/plain\r\n\r\n%s %s\n' $uid $count
CGI
chmod +x www/cgi-bin/$uid
httpd -c /dev/null -p $port -h /.asyncjobx/www || exit

terminated= idle=0
trap terminated=1 TERM
until [ -e end -o -e raised -o -n "$terminated" -o $idle -ge $patience ]; do
  sleep 1 &
  wait $!
  idle=$((idle + 1))
  [ -e asked ] && rm asked && idle=0
done
sleep 1 # for the last reply to get out
[ -e end -o $idle -ge $patience ] && exit 0
[ -e raised ] && exit $exit_retry
exit $exit_restart
